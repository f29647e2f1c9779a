"""A site's only outbound path: every reply is built here, under the policy, and audited first."""

import errno
import logging
import re
from collections.abc import Callable
from statistics import fmean
from typing import assert_never

from fedrt.client.config import SitePolicy
from fedrt.client.privacy import outcomes
from fedrt.client.privacy.audit import AuditLog
from fedrt.client.privacy.disclosure import summarize_scores
from fedrt.shared.errors import ErrorCode, FedrtError, SiteError
from fedrt.shared.model.weights import serialize_weights
from fedrt.shared.schema import messages
from fedrt.shared.schema.messages import Reply, Request

log = logging.getLogger(__name__)

OutgoingReply = tuple[Reply, bytes | None]


class Egress:
    def __init__(self, policy: SitePolicy, audit_log: AuditLog) -> None:
        self._policy = policy
        self._audit_log = audit_log
        self.last_error: Exception | None = None  # for the local operator only

    def process_request(
        self, request: Request | None, handler: Callable[[], outcomes.Outcome]
    ) -> OutgoingReply:
        """Run `handler` and build the reply. Never raise: Flower would send the exception text."""
        try:
            reply, weights = self._build_reply(handler())
            self._audit_log.append_entry(request, reply, weights)
        except Exception as error:
            return self.reject_request(request, error), None
        return reply, weights

    def reject_request(self, request: Request | None, error: Exception) -> Reply:
        self.last_error = error
        reply = messages.ErrorReply(code=_get_error_code(error))
        log.error("%s: %s", reply.code, error, exc_info=not isinstance(error, FedrtError))
        try:
            self._audit_log.append_entry(request, reply, None)
        except OSError:
            # Send the code even on a full disk, so that the coordinator can report the cause.
            log.exception("The code %s was sent without an entry in the audit log", reply.code)
        return reply

    def _build_reply(self, outcome: outcomes.Outcome) -> OutgoingReply:
        match outcome:
            case None:
                return messages.DoneReply(), None
            case outcomes.EnrollmentOutcome():
                return self._build_enrolled_reply(outcome), None
            case outcomes.InitialWeightsOutcome(weights):
                return messages.DoneReply(), serialize_weights(weights)
            case outcomes.TrainingOutcome(update=update):
                packed_update = serialize_weights(update) if update else None
                return self._build_trained_reply(outcome), packed_update
            case outcomes.ValidationOutcome(scores):
                score = round(fmean(scores), 4) if self._has_min_patients(len(scores)) else None
                return messages.ValidatedModel(n_patients=len(scores), score=score), None
            case outcomes.RankingOutcome(costs, basis):
                order = sorted(range(len(costs)), key=costs.__getitem__)
                return messages.RankedTrials(order=tuple(order), basis=basis), None
            case outcomes.DetectionOutcome(detections):
                return messages.DetectedStructures(detected_by_structure=detections), None
            case outcomes.LocalModelOutcome(weights):
                is_released = self._policy.release_own_models
                return messages.DoneReply(), serialize_weights(weights) if is_released else None
            case outcomes.StudyScores():
                summary = summarize_scores(outcome, min_patients=self._policy.min_patients)
                return messages.SummarizedScores(summary=summary), None
        assert_never(outcome)

    def _build_enrolled_reply(self, enrollment: outcomes.EnrollmentOutcome) -> Reply:
        patient_counts = enrollment.patient_count_by_subgroup
        subgroups = (
            name for name, count in patient_counts.items() if self._has_min_patients(count)
        )
        return enrollment.reply.model_copy(update={"subgroups": tuple(subgroups)})

    def _build_trained_reply(self, outcome: outcomes.TrainingOutcome) -> Reply:
        # A short round may have sampled fewer patients than the site trains on.
        has_loss = self._has_min_patients(min(outcome.patient_count, outcome.sample_count // 4))
        return messages.TrainedRound(
            n_patients=outcome.patient_count,
            n_validation_patients=outcome.validation_patient_count,
            steps=outcome.step_count,
            samples=outcome.sample_count,
            is_finite=outcome.loss is not None,
            loss=round(outcome.loss, 4) if has_loss and outcome.loss is not None else None,
        )

    def _has_min_patients(self, patient_count: int) -> bool:
        return patient_count >= self._policy.min_patients


def _get_error_code(error: Exception) -> ErrorCode:
    if isinstance(error, SiteError):
        return error.code
    if isinstance(error, FedrtError):
        return ErrorCode.BAD_DATA
    # Matched by message, because torch's allocators raise a plain RuntimeError.
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
        return ErrorCode.OUT_OF_MEMORY
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ErrorCode.DISK_FULL
    return ErrorCode.INTERNAL
