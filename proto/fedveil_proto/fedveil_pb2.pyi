from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Chunk(_message.Message):
    __slots__ = ("length", "sha256", "data")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    length: int
    sha256: bytes
    data: bytes
    def __init__(self, length: _Optional[int] = ..., sha256: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "schema", "model", "epoch", "seal")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    schema: str
    model: str
    epoch: bytes
    seal: str
    def __init__(self, protocol: _Optional[int] = ..., schema: _Optional[str] = ..., model: _Optional[str] = ..., epoch: _Optional[bytes] = ..., seal: _Optional[str] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("kind", "round", "ticket", "model", "epoch", "key")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[Task.Kind]
        TRAIN: _ClassVar[Task.Kind]
        FINISHED: _ClassVar[Task.Kind]
        EVICTED: _ClassVar[Task.Kind]
    WAIT: Task.Kind
    TRAIN: Task.Kind
    FINISHED: Task.Kind
    EVICTED: Task.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    kind: Task.Kind
    round: int
    ticket: bytes
    model: bytes
    epoch: bytes
    key: SignedKey
    def __init__(self, kind: _Optional[_Union[Task.Kind, str]] = ..., round: _Optional[int] = ..., ticket: _Optional[bytes] = ..., model: _Optional[bytes] = ..., epoch: _Optional[bytes] = ..., key: _Optional[_Union[SignedKey, _Mapping]] = ...) -> None: ...

class SignedKey(_message.Message):
    __slots__ = ("epoch", "public_key", "certificate", "signature", "scope", "scope_signature")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    public_key: bytes
    certificate: bytes
    signature: bytes
    scope: KeyScope
    scope_signature: bytes
    def __init__(self, epoch: _Optional[bytes] = ..., public_key: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., scope: _Optional[_Union[KeyScope, _Mapping]] = ..., scope_signature: _Optional[bytes] = ...) -> None: ...

class KeyScope(_message.Message):
    __slots__ = ("run", "first_round", "last_round")
    RUN_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROUND_FIELD_NUMBER: _ClassVar[int]
    LAST_ROUND_FIELD_NUMBER: _ClassVar[int]
    run: bytes
    first_round: int
    last_round: int
    def __init__(self, run: _Optional[bytes] = ..., first_round: _Optional[int] = ..., last_round: _Optional[int] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("ticket", "samples", "ciphertexts", "plaintext", "declined", "epsilon")
    class Declined(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NO: _ClassVar[Upload.Declined]
        BUDGET_SPENT: _ClassVar[Upload.Declined]
        OUT_OF_RANGE: _ClassVar[Upload.Declined]
    NO: Upload.Declined
    BUDGET_SPENT: Upload.Declined
    OUT_OF_RANGE: Upload.Declined
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXTS_FIELD_NUMBER: _ClassVar[int]
    PLAINTEXT_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    samples: int
    ciphertexts: _containers.RepeatedScalarFieldContainer[bytes]
    plaintext: bytes
    declined: Upload.Declined
    epsilon: float
    def __init__(self, ticket: _Optional[bytes] = ..., samples: _Optional[int] = ..., ciphertexts: _Optional[_Iterable[bytes]] = ..., plaintext: _Optional[bytes] = ..., declined: _Optional[_Union[Upload.Declined, str]] = ..., epsilon: _Optional[float] = ...) -> None: ...

class Challenge(_message.Message):
    __slots__ = ("seed",)
    SEED_FIELD_NUMBER: _ClassVar[int]
    seed: bytes
    def __init__(self, seed: _Optional[bytes] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("ticket", "projections")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROJECTIONS_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    projections: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, ticket: _Optional[bytes] = ..., projections: _Optional[_Iterable[float]] = ...) -> None: ...

class Beginning(_message.Message):
    __slots__ = ("protocol", "round", "chunks", "parameters", "run", "seal")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    round: int
    chunks: int
    parameters: str
    run: bytes
    seal: str
    def __init__(self, protocol: _Optional[int] = ..., round: _Optional[int] = ..., chunks: _Optional[int] = ..., parameters: _Optional[str] = ..., run: _Optional[bytes] = ..., seal: _Optional[str] = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("epoch", "revision")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    revision: int
    def __init__(self, epoch: _Optional[bytes] = ..., revision: _Optional[int] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("public_key", "relinearisation", "galois")
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    RELINEARISATION_FIELD_NUMBER: _ClassVar[int]
    GALOIS_FIELD_NUMBER: _ClassVar[int]
    public_key: SignedKey
    relinearisation: bytes
    galois: bytes
    def __init__(self, public_key: _Optional[_Union[SignedKey, _Mapping]] = ..., relinearisation: _Optional[bytes] = ..., galois: _Optional[bytes] = ...) -> None: ...

class Probes(_message.Message):
    __slots__ = ("epoch", "client", "projections", "leftovers", "square", "claimed", "range")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    PROJECTIONS_FIELD_NUMBER: _ClassVar[int]
    LEFTOVERS_FIELD_NUMBER: _ClassVar[int]
    SQUARE_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    client: str
    projections: bytes
    leftovers: bytes
    square: bytes
    claimed: _containers.RepeatedScalarFieldContainer[float]
    range: bytes
    def __init__(self, epoch: _Optional[bytes] = ..., client: _Optional[str] = ..., projections: _Optional[bytes] = ..., leftovers: _Optional[bytes] = ..., square: _Optional[bytes] = ..., claimed: _Optional[_Iterable[float]] = ..., range: _Optional[bytes] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("failed", "norm")
    FAILED_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    failed: str
    norm: float
    def __init__(self, failed: _Optional[str] = ..., norm: _Optional[float] = ...) -> None: ...

class RowValues(_message.Message):
    __slots__ = ("epoch", "client", "ciphertexts", "labels", "classes", "toward", "readouts")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    TOWARD_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    client: str
    ciphertexts: _containers.RepeatedScalarFieldContainer[bytes]
    labels: _containers.RepeatedScalarFieldContainer[int]
    classes: int
    toward: bytes
    readouts: int
    def __init__(self, epoch: _Optional[bytes] = ..., client: _Optional[str] = ..., ciphertexts: _Optional[_Iterable[bytes]] = ..., labels: _Optional[_Iterable[int]] = ..., classes: _Optional[int] = ..., toward: _Optional[bytes] = ..., readouts: _Optional[int] = ...) -> None: ...

class Clients(_message.Message):
    __slots__ = ("epoch", "names")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, epoch: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Sums(_message.Message):
    __slots__ = ("epoch", "client", "totals", "block_totals", "readouts")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOTALS_FIELD_NUMBER: _ClassVar[int]
    READOUTS_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    client: str
    totals: _containers.RepeatedScalarFieldContainer[bytes]
    block_totals: _containers.RepeatedScalarFieldContainer[bytes]
    readouts: int
    def __init__(self, epoch: _Optional[bytes] = ..., client: _Optional[str] = ..., totals: _Optional[_Iterable[bytes]] = ..., block_totals: _Optional[_Iterable[bytes]] = ..., readouts: _Optional[int] = ...) -> None: ...

class Products(_message.Message):
    __slots__ = ("epoch", "client", "ciphertexts", "count", "sketches")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SKETCHES_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    client: str
    ciphertexts: _containers.RepeatedScalarFieldContainer[bytes]
    count: int
    sketches: int
    def __init__(self, epoch: _Optional[bytes] = ..., client: _Optional[str] = ..., ciphertexts: _Optional[_Iterable[bytes]] = ..., count: _Optional[int] = ..., sketches: _Optional[int] = ...) -> None: ...

class Distances(_message.Message):
    __slots__ = ("epoch", "totals")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    totals: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, epoch: _Optional[bytes] = ..., totals: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Blinded(_message.Message):
    __slots__ = ("epoch", "ciphertexts", "statistic", "count", "paired")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXTS_FIELD_NUMBER: _ClassVar[int]
    STATISTIC_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    epoch: bytes
    ciphertexts: _containers.RepeatedScalarFieldContainer[bytes]
    statistic: str
    count: int
    paired: bool
    def __init__(self, epoch: _Optional[bytes] = ..., ciphertexts: _Optional[_Iterable[bytes]] = ..., statistic: _Optional[str] = ..., count: _Optional[int] = ..., paired: bool = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    def __init__(self, values: _Optional[bytes] = ...) -> None: ...

class Residues(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    def __init__(self, values: _Optional[bytes] = ...) -> None: ...

class Costs(_message.Message):
    __slots__ = ("wall", "cpu", "peak_memory")
    class WallEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CpuEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    WALL_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_FIELD_NUMBER: _ClassVar[int]
    wall: _containers.ScalarMap[str, float]
    cpu: _containers.ScalarMap[str, float]
    peak_memory: int
    def __init__(self, wall: _Optional[_Mapping[str, float]] = ..., cpu: _Optional[_Mapping[str, float]] = ..., peak_memory: _Optional[int] = ...) -> None: ...
