"""The sections on verifying key holders, and on a server that breaks the protocol."""

from collections.abc import Iterator

from fedveil._report import units
from fedveil._report.audit.attacks import INTERVALS, NOT_MEASURED, VIEWS, Audit, interval
from fedveil._report.page import Block, Table, Text

CHEATS = {
    "one_upload": "Open one upload",
    "key": "Recover the key",
    "readouts": "Choose readouts",
    "leave_one_out": "Leave one out",
    "median": "Read a median's values",
    "canaries": "Tell two updates apart",
}


def admission(audit: Audit) -> Iterator[Block]:
    if "admission" not in audit:
        yield Text(NOT_MEASURED, "aside")
        return
    yield Text(
        "Each client holds one digit, and the sum gives the digits away. To tell whose each one is, the "
        "server has the answers to its challenge and the update's norm. Verifying key holders need no "
        "challenge, but the server still learns the norm, unless they add the noise. Gradients that reach "
        "training.clip all have the same norm."
    )
    rows = [
        [name, str(run["challenge_answers"]), *(interval(run["reconstruction"][view]) for view in VIEWS)]
        for name, run in audit["admission"].items()
    ]
    columns = ["Key holder", "Challenge answers for each update", *VIEWS.values()]
    yield Table("Cosine with the client's digit", columns, rows, INTERVALS)


def cheats(audit: Audit) -> Iterator[Block]:
    if "dishonest_server" not in audit:
        yield Text(NOT_MEASURED, "aside")
        return
    runs = audit["dishonest_server"]
    yield Text(
        "In a small federation on digits, the server breaks the protocol. It faces the default key holder, "
        "or 1 or 3 verifying ones, of which some may collude: they give it their shares of the key. With "
        "noise, the holders add that of client-level differential privacy."
    )
    rows = [[name, *(_outcome(run.get(cheat)) for cheat in CHEATS)] for name, run in runs.items()]
    caption = (
        "For the key, the share of its coefficients that are right; guessing gets up to a third. For telling "
        f"updates apart, the AUC. Otherwise the cosine with a client's update, less the mean. {INTERVALS}"
    )
    yield Table("What the server gets", ["Key holders", *CHEATS.values()], rows, caption)
    for canaries in [run["canaries"] for run in runs.values() if "canaries" in run][:1]:
        yield Text(
            f"At ε = {canaries['epsilon']:.3g} and δ = {canaries['delta']:g}, one honest key holder's noise "
            f"keeps the expected AUC of every attack to {canaries['bound']:.2f}.",
            "aside",
        )
    refusals = {
        (CHEATS[cheat], result["refused"]): None
        for run in runs.values()
        for cheat, result in run.items()
        if result["refused"]
    }
    if refusals:
        yield Table("Why an honest key holder refused", ["Attempt", "Reason"], list(refusals), numeric=())


def _outcome(result: Audit | None) -> str:
    return units.MISSING if result is None else interval(result) + ", refused" * bool(result["refused"])
