"""Execution of a study: enroll the sites, plan, train every arm and collect the summaries."""

import asyncio
import logging
from collections import defaultdict

from fedrt import __version__
from fedrt.server.orchestration.arm_runner import ArmRunner
from fedrt.server.orchestration.participation import find_omitted_strategies
from fedrt.server.orchestration.planning import derive_plan, validate_network_signatures
from fedrt.server.orchestration.rpc import SiteRpcClient
from fedrt.server.orchestration.summary_validation import validate_summaries
from fedrt.server.state.results import RESULTS_FILE, StudyResults
from fedrt.server.state.run_store import RunStore
from fedrt.server.state.status import EtaEstimator, RunPhase, RunStatus, StatusCallback
from fedrt.shared.config.plan import Plan
from fedrt.shared.errors import FedrtError
from fedrt.shared.schema.messages import (
    DoneReply,
    EnrolledSite,
    EnrollSite,
    PrepareCohort,
    SummarizedScores,
    SummarizeScores,
)
from fedrt.strategies.core.release import format_omissions

log = logging.getLogger(__name__)

# Concurrent arms keep a fast site busy while a slow one delays a round. Each shared arm
# costs the coordinator a few copies of the model, so their number is bounded.
MAX_CONCURRENT_SHARED_ARMS = 10
MAX_CONCURRENT_LOCAL_ARMS = 2  # per site


class StudyOrchestrator:
    def __init__(
        self, store: RunStore, rpc_client: SiteRpcClient, on_status: StatusCallback
    ) -> None:
        self._store = store
        self._rpc_client = rpc_client
        self._on_status = on_status
        self._arm_runners = [ArmRunner(arm, store, rpc_client) for arm in store.list_active_arms()]
        self._phase: RunPhase = "enrolling"
        self._eta_estimator = EtaEstimator()

    async def run_study(self) -> StudyResults:
        self._set_phase("enrolling")
        enrollments = await self._enroll_sites()
        self._store.register_enrollments(enrollments)
        omitted_strategies = self._omit_strategies()
        plan = self._store.run.plan or self._create_plan(enrollments)
        self._store.update_run(plan=plan)
        self._set_phase("preparing")
        await self._prepare_sites(plan)
        self._set_phase("training")
        await self._run_arms()
        self._store.update_run(omitted_strategies=omitted_strategies)
        self._set_phase("reporting")
        results = await self._collect_results(plan)
        validate_summaries(results)
        results.save(self._store.run_directory / RESULTS_FILE)
        return results

    def publish_status(self) -> None:
        """Pass the current `RunStatus` to the status callback."""
        arms = tuple(runner.get_status() for runner in self._arm_runners)
        remaining_s = (
            self._eta_estimator.estimate_remaining_s(arms) if self._phase == "training" else None
        )
        pending_sites = self._rpc_client.pending_sites
        self._on_status(
            RunStatus(phase=self._phase, arms=arms, awaited=pending_sites, seconds_left=remaining_s)
        )

    def mark_finished(self) -> None:
        self._set_phase("finished")

    def _set_phase(self, phase: RunPhase) -> None:
        self._phase = phase
        self.publish_status()

    async def _enroll_sites(self) -> dict[str, EnrolledSite]:
        run = self._store.run

        async def enroll_site(site: str) -> tuple[str, EnrolledSite]:
            request = EnrollSite(run=run.id, version=__version__, manifest=run.manifest, site=site)
            return site, (await self._rpc_client.send_request(site, request, EnrolledSite))[0]

        return dict(await asyncio.gather(*map(enroll_site, self._store.active_sites)))

    def _omit_strategies(self) -> dict[str, str]:
        """Remove the arms that the sites would refuse, and return the reasons by strategy."""
        omitted_strategies = find_omitted_strategies(self._store)
        notices = format_omissions(omitted_strategies)
        self._arm_runners = [
            runner for runner in self._arm_runners if runner.arm.strategy not in omitted_strategies
        ]
        if not self._arm_runners:
            raise FedrtError(
                f"No strategy of this study can run. {' '.join(notices)}",
                code="all-strategies-omitted",
                hint="Repeat the command once that site has restarted, or include more sites.",
            )
        for notice in notices:
            log.info("%s", notice)
        return omitted_strategies

    def _create_plan(self, enrollments: dict[str, EnrolledSite]) -> Plan:
        manifest = self._store.run.manifest
        training_enrollments = [
            enrollments[site] for site in manifest.training_sites if site in enrollments
        ]
        contoured_structures = {name for site in training_enrollments for name in site.structures}
        if missing_structures := [
            name for name in manifest.study.structures if name not in contoured_structures
        ]:
            raise FedrtError(
                f"structures: no patient at any site has {', '.join(missing_structures)}.",
                code="missing-structure",
                hint="Correct the name, or have the sites add it under [aliases] in site.toml.",
            )
        available_subgroups = {name for site in training_enrollments for name in site.subgroups}
        if missing_subgroups := [
            name for name in manifest.study.experiments.subgroups if name not in available_subgroups
        ]:
            raise FedrtError(
                f"experiments.subgroups: no site has enough {missing_subgroups[0]} scans.",
                code="missing-subgroup",
                hint="Remove it.",
            )
        validate_network_signatures(manifest.study, enrollments)
        return derive_plan(manifest.study, training_enrollments)

    async def _prepare_sites(self, plan: Plan) -> None:
        request = PrepareCohort(run=self._store.run.id, plan=plan)
        await asyncio.gather(
            *(
                self._rpc_client.send_request(site, request, DoneReply)
                for site in self._store.active_sites
            )
        )

    async def _run_arms(self) -> None:
        shared_semaphore = asyncio.Semaphore(MAX_CONCURRENT_SHARED_ARMS)
        local_semaphores: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_CONCURRENT_LOCAL_ARMS)
        )
        tasks: dict[str, asyncio.Task[None]] = {}

        async def run_arm(runner: ArmRunner) -> None:
            arm = runner.arm
            if arm.parent_arm:
                await tasks[arm.parent_arm.id]
            async with local_semaphores[arm.trainers[0]] if arm.is_local else shared_semaphore:
                await runner.train_and_score()

        async with asyncio.TaskGroup() as group:
            tasks.update(
                (runner.arm.id, group.create_task(run_arm(runner))) for runner in self._arm_runners
            )

    async def _collect_results(self, plan: Plan) -> StudyResults:
        run, sites = self._store.run, self._store.active_sites
        request = SummarizeScores(run=run.id, omitted_strategies=tuple(run.omitted_strategies))
        responses = await asyncio.gather(
            *(self._rpc_client.send_request(site, request, SummarizedScores) for site in sites)
        )
        return StudyResults(
            version=__version__,
            manifest=run.manifest,
            split=run.split,
            dropped=run.dropped,
            plan=plan,
            sites=run.sites or {},
            omitted_strategies=run.omitted_strategies,
            arms=tuple(runner.record for runner in self._arm_runners),
            summaries={
                site: reply.summary for site, (reply, _) in zip(sites, responses, strict=True)
            },
        )
