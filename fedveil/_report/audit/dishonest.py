"""The sections on a server or a key holder that breaks the protocol."""

from collections.abc import Iterator

from fedveil._report.audit.attacks import VIEWS, Audit, interval
from fedveil._report.page import Block, Table, Text

_CHEATS = {
    "even_sum": "No cheat: an even sum",
    "one_upload": "Open one upload",
    "altered": "Alter ciphertexts",
    "copied": "Copy an upload",
    "models": "Send different models",
    "replay": "Replay a round",
    "skewed": "Skew the weights",
    "varied": "Vary the weights",
    "key": "Recover the key",
    "readouts": "Choose the questions",
    "leave_one_out": "Leave one out",
    "median": "Read a median's values",
    "canaries": "Tell two updates apart (AUC)",
    "questions": "Solve the questions",
    "shift": "Shift the sum",
}
_EARLIER_SCORE = (
    "The score is the cosine with a client's update, less the mean. For the key, it is the share of right "
    "coefficients, and guessing gets up to a third. Every key holder but the default one verifies."
)


def admission(audit: Audit) -> Iterator[Block]:
    """Only format 1 has this study, as admission then had a challenge."""
    if "admission" not in audit:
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
    yield Table("Cosine with the client's digit", columns, rows)


def server(audit: Audit) -> Iterator[Block]:
    if "dishonest_server" not in audit:
        return
    score = _EARLIER_SCORE if audit["format"] == 1 else "The score is the cosine with a client's update."
    yield Text(
        "In a small federation on digits, the server breaks the protocol. Each table has the default key "
        "holder, or a number of them, of which some may collude with the server. With noise, the honest "
        f"holders add that of client-level differential privacy. {score}"
    )
    for name, run in audit["dishonest_server"].items():
        yield _outcomes(f"A dishonest server. Key holders: {name}", run)


def holder(audit: Audit) -> Iterator[Block]:
    if "dishonest_holder" in audit:
        yield Text(
            "The only key holder breaks the protocol, and the server follows it. The holder tries to solve "
            "the server's questions for the updates, and bends its share of the sum. The score is the cosine "
            "with a client's update, or that of the sum with the direction of the shift."
        )
        yield _outcomes("A dishonest key holder", audit["dishonest_holder"]["default"])


def _outcomes(title: str, run: Audit) -> Table:
    rows = [[_CHEATS[cheat], interval(result), result["refused"] or ""] for cheat, result in run.items()]
    caption = ""
    if canaries := run.get("canaries"):
        caption = (
            f"At ε = {canaries['epsilon']:.3g} and δ = {canaries['delta']:g}, if any key holder is honest, "
            f"its noise keeps the expected AUC of every attack to {canaries['bound']:.2f}."
        )
    return Table(title, ["Attempt", "Score", "Why an honest party refused"], rows, caption, numeric=[1])
