"""The report of a privacy audit."""

from pathlib import Path

from fedveil._report.audit import keyholder, overview, server
from fedveil._report.page import Section, write_page
from fedveil._report.stored import FORMAT
from fedveil_core.errors import InputError
from fedveil_core.storage.files import read_json, require_format


def write_audit_report(folder: Path) -> Path:
    path = folder / "audit.json"
    audit = read_json(path)
    require_format(audit.get("format"), FORMAT, path)
    try:
        subtitle = overview.subtitle(audit)
        sections = [
            Section("Overview", overview.blocks(audit)),
            Section("Reconstruction", server.reconstruction(audit)),
            Section("Membership", server.membership(audit)),
            Section("Update estimation", server.update_estimation(audit)),
            Section("Plane numbers and distances", server.rule_inputs(audit)),
            Section("Key holder", [*keyholder.planes(audit), *keyholder.statistic(audit)]),
            Section("Settings", overview.settings(audit)),
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: a field is missing or wrong ({error}).") from None
    return write_page(folder, "Privacy audit", subtitle, sections)
