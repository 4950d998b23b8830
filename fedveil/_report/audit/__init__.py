"""The report of a privacy audit."""

from pathlib import Path

from fedveil._report.audit import attacks, dishonest_server, overview
from fedveil._report.page import write_page
from fedveil._report.stored import FORMAT
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json, require_format


def write_audit_report(folder: Path) -> Path:
    path = folder / "audit.json"
    audit = read_json(path)
    require_format(audit.get("format"), FORMAT, path)
    try:
        subtitle = overview.subtitle(audit)
        # As lists, so that every field is read inside this block.
        sections = {
            "Overview": list(overview.blocks(audit)),
            "Reconstruction": list(attacks.reconstruction(audit)),
            "Membership": list(attacks.membership(audit)),
            "Update estimation": list(attacks.update_estimation(audit)),
            "Plane numbers and distances": list(attacks.rule_inputs(audit)),
            "Key holder": list(attacks.keyholder(audit)),
            "Admission": list(dishonest_server.admission(audit)),
            "Dishonest server": list(dishonest_server.cheats(audit)),
            "Settings": list(overview.settings(audit)),
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: a field is missing or wrong ({error}).") from None
    return write_page(folder, "Privacy audit", subtitle, sections)
