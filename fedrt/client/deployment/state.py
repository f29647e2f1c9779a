"""The files in a site's state directory: its invitation, approvals, status and audit log."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from fedrt.client.privacy.audit import AUDIT_FILE, AuditEntry, read_audit_log
from fedrt.shared.config.study import StudyManifest
from fedrt.shared.daemon import HeartbeatStatus, load_optional_record
from fedrt.shared.errors import ErrorCode, FedrtError
from fedrt.shared.records import VersionedRecord, serialize_as
from fedrt.shared.schema.invitation import Invitation
from fedrt.shared.terminal import sanitize_terminal_text

INVITATION_FILE = "invitation.json"
KEY_FILE = "site.key"
APPROVALS_FILE = "approvals.json"
PROPOSAL_FILE = "proposal.json"
WORKER_LOG_FILE = "work.log"


def load_site_invitation(state_directory: Path) -> Invitation:
    if not (state_directory / INVITATION_FILE).exists():
        raise FedrtError(
            f"There is no site in {state_directory}.",
            code="no-site",
            hint="Create one with `fedrt client join`, or give its directory with --folder.",
        )
    return Invitation.load(state_directory / INVITATION_FILE)


class StudyApprovals(VersionedRecord):
    """Stores complete manifests, so that any change to a study or its sites needs new approval."""

    manifests: Annotated[tuple[StudyManifest, ...], serialize_as("charters")] = ()

    @classmethod
    def from_directory(cls, state_directory: Path) -> Self:
        return load_optional_record(cls, state_directory / APPROVALS_FILE) or cls()


class StudyProposal(VersionedRecord):
    """The latest study that the site rejected because it was not approved."""

    manifest: Annotated[StudyManifest, serialize_as("charter")]


def check_study_approval(
    state_directory: Path, accept_any_study: bool, manifest: StudyManifest, site_name: str
) -> bool:
    """Return whether to participate as `site_name`. Save a proposal if only approval is missing."""
    if site_name != load_site_invitation(state_directory).site:
        return False
    if accept_any_study or manifest in StudyApprovals.from_directory(state_directory).manifests:
        delete_proposal(state_directory)
        return True
    StudyProposal(manifest=manifest).save(state_directory / PROPOSAL_FILE)
    return False


def find_pending_study(state_directory: Path) -> StudyManifest | None:
    proposal = load_optional_record(StudyProposal, state_directory / PROPOSAL_FILE)
    if (
        proposal
        and proposal.manifest not in StudyApprovals.from_directory(state_directory).manifests
    ):
        return proposal.manifest
    return None


def delete_proposal(state_directory: Path) -> None:
    (state_directory / PROPOSAL_FILE).unlink(missing_ok=True)


def clear_approvals(state_directory: Path) -> None:
    delete_proposal(state_directory)
    StudyApprovals().save(state_directory / APPROVALS_FILE)


class ClientStatus(HeartbeatStatus):
    connection_error: Annotated[str | None, serialize_as("problem")] = None
    run: str = ""  # the assigned run's id
    task: str = ""  # the request being processed
    failure: ErrorCode | None = None  # with which this site stopped the latest study


def format_client_status(state_directory: Path, status: ClientStatus) -> str:
    invitation = load_site_invitation(state_directory)
    if not status.is_running:
        lines = [f"{invitation.site} is not running. Start it with `fedrt client start`."]
    elif status.connection_error:
        lines = [f"{invitation.site} is not connected, and is retrying.", status.connection_error]
    else:
        lines = [f"{invitation.site} is connected to {invitation.coordinator.url}."]
    if find_pending_study(state_directory):
        lines.append("A study awaits approval. Read it with `fedrt client approve`.")
    elif status.is_running and status.run:
        lines.append(f"Run {status.run}: {status.task or 'waiting for the coordinator'}.")
    if status.is_running and status.failure:
        lines.append(
            f"This site stopped the latest study with `{status.failure}`. "
            f"See {state_directory / WORKER_LOG_FILE} for the cause. "
            "Fix it, and ask the coordinator to resume."
        )
    if model_directories := list(state_directory.glob("runs/*/models")):
        latest_directory = max(model_directories, key=lambda path: path.stat().st_mtime)
        lines.append(f"The latest models are in {latest_directory}.")
        if (report_path := latest_directory.with_name("patients.html")).exists():
            lines.append(f"Your patients' scores and overlays are in {report_path}.")
    return "\n".join(lines)


def iter_audit_lines(state_directory: Path, *, as_json: bool) -> Iterator[str]:
    load_site_invitation(state_directory)
    reply_count = weight_bytes = 0
    for entry in read_audit_log(state_directory / AUDIT_FILE):
        reply_count, weight_bytes = reply_count + 1, weight_bytes + entry.weight_bytes
        yield entry.model_dump_json() if as_json else _format_audit_entry(entry)
    if not as_json:
        yield (
            f"{reply_count} replies, with {weight_bytes / 1e6:.1f} MB of weights. "
            "The log's hash chain is intact. --json prints every value."
        )


def _format_audit_entry(entry: AuditEntry) -> str:
    request, reply = entry.request or {"kind": "unreadable"}, dict(entry.reply)
    request_fields = [
        f"{request[key]}" for key in ("run", "kind", "arm", "round") if key in request
    ]
    kind = reply.pop("kind")
    if summary := reply.pop("summary", None):
        reply |= {"score_summaries": len(summary["scores"]), "comparisons": len(summary["pairs"])}
    if entry.weight_bytes:
        reply["weight_bytes"] = entry.weight_bytes
    values = "".join(f" {key}={json.dumps(value)}" for key, value in reply.items())
    line = f"{entry.time:%Y-%m-%d %H:%M:%S} UTC  {' '.join(request_fields)} -> {kind}{values}"
    return sanitize_terminal_text(line)  # the request is untrusted
