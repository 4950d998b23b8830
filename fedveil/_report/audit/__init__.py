"""The report of a privacy audit."""

from pathlib import Path

from fedveil._report.audit import attacks, dishonest, overview
from fedveil._report.page import Block, write_page
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json, require_format

_FORMAT = 2
_SECTIONS = {
    "Overview": overview.blocks,
    "Reconstruction": attacks.reconstruction,
    "Membership": attacks.membership,
    "Update estimation": attacks.update_estimation,
    "Plane numbers and distances": attacks.rule_inputs,
    "Key holder": attacks.keyholder,
    "Admission": dishonest.admission,
    "Dishonest server": dishonest.server,
    "Dishonest key holder": dishonest.holder,
    "Settings": overview.settings,
}


def read_audit(folder: Path) -> tuple[str, dict[str, list[Block]]]:
    """The report's subtitle and sections."""
    path = folder / "audit.json"
    audit = read_json(path)
    require_format(audit.get("format"), _FORMAT, path)
    try:
        return overview.subtitle(audit), {title: list(blocks(audit)) for title, blocks in _SECTIONS.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: a field is missing or wrong ({error}).") from None


def write_audit_report(folder: Path) -> Path:
    return write_page(folder, "Privacy audit", *read_audit(folder))
