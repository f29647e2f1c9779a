"""User-facing exceptions, and the error codes that a site may send to the coordinator."""

from enum import StrEnum


class FedrtError(Exception):
    """An error in the user's input or setup. `str(error)` is the message, then the hint.

    Attributes:
        message: The cause, with the offending parameters and values.
        code: A stable kebab-case identifier of the cause, such as `"truncated-file"`.
        hint: The remedy, or `""` if the message implies it.
    """

    def __init__(self, message: str, *, code: str = "invalid-input", hint: str = "") -> None:
        super().__init__(message)
        self.message, self.code, self.hint = message, code, hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class ErrorCode(StrEnum):
    """The only information that a coordinator receives about a site's failure."""

    NOT_APPROVED = "not-approved"
    VERSION_MISMATCH = "version-mismatch"
    BAD_REQUEST = "bad-request"
    BAD_DATA = "bad-data"
    TOO_FEW_PATIENTS = "too-few-patients"
    AGAINST_POLICY = "against-policy"
    COHORT_CHANGED = "cohort-changed"
    PLAN_TOO_LARGE = "plan-too-large"
    NETWORK_MISSING = "network-missing"
    NETWORK_UNFIT = "network-unfit"
    NETWORK_DIFFERS = "network-differs"
    OUT_OF_MEMORY = "out-of-memory"
    DISK_FULL = "disk-full"
    STATE_LOST = "state-lost"
    INTERRUPTED = "interrupted"
    INTERNAL = "internal"


ERROR_CODE_DESCRIPTIONS = {
    ErrorCode.NOT_APPROVED: "has not approved this study. Ask it to run `fedrt client approve`",
    ErrorCode.VERSION_MISMATCH: "runs a different fedrt version. Use the same on both sides",
    ErrorCode.BAD_REQUEST: "rejected a request that is inconsistent with the study",
    ErrorCode.BAD_DATA: "cannot use its data. `fedrt check` at the site names the cause",
    ErrorCode.TOO_FEW_PATIENTS: "has too few usable patients. Add patients, or exclude the site",
    ErrorCode.AGAINST_POLICY: "may not release what this study requires. See its log",
    ErrorCode.COHORT_CHANGED: "has data that changed since the study started. Restore its data",
    ErrorCode.PLAN_TOO_LARGE: "does not allow a plan this large. Use a smaller patch or network",
    ErrorCode.NETWORK_MISSING: (
        "cannot load the study's network. Check `network` in the study, or ask the site to install "
        "it and list it under [networks] in its site.toml"
    ),
    ErrorCode.NETWORK_UNFIT: (
        "has a network that is incompatible with this study, often because of `patch`. See its log"
    ),
    ErrorCode.NETWORK_DIFFERS: (
        "has a network under that name that changed since the study started. "
        "Install the same version at every site"
    ),
    ErrorCode.OUT_OF_MEMORY: "ran out of memory. Free its device, then resume",
    ErrorCode.DISK_FULL: "has a full disk. Free disk space there, then resume",
    ErrorCode.STATE_LOST: "has lost its state for this run. Restore it, or start a new run",
    ErrorCode.INTERRUPTED: "was interrupted during a request. Resume the run",
    ErrorCode.INTERNAL: "failed with an unexpected error. See its log",
}


class SiteError(FedrtError):
    """A failure at a site. Only `code` leaves the site; the message stays in its log."""

    code: ErrorCode

    def __init__(self, code: ErrorCode, message: str, *, hint: str = "") -> None:
        super().__init__(message, code=code, hint=hint)
