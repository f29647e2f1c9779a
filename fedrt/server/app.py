"""The Flower ServerApp: the same in a simulation and in a deployment."""

import asyncio
from collections.abc import Mapping

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrt.server.orchestration.orchestrator import StudyOrchestrator
from fedrt.server.orchestration.rpc import SiteRpcClient
from fedrt.server.report import write_report
from fedrt.server.state.run_store import RunStore
from fedrt.server.state.status import StatusCallback
from fedrt.shared.model.card import write_model_cards

STATUS_INTERVAL_S = 0.5


def create_server_app(
    store: RunStore,
    node_ids: Mapping[str, int],
    on_status: StatusCallback,
    *,
    poll_interval_s: float = 0.05,
) -> ServerApp:
    """Create the app that runs the study in `store`. `node_ids` maps sites to Flower nodes."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        try:
            asyncio.run(
                _run_study(
                    store, SiteRpcClient(grid, node_ids, poll_interval_s=poll_interval_s), on_status
                )
            )
        except ExceptionGroup as group:
            raise _unwrap_exception_group(group) from None

    return app


async def _run_study(store: RunStore, rpc_client: SiteRpcClient, on_status: StatusCallback) -> None:
    orchestrator = StudyOrchestrator(store, rpc_client, on_status)

    async def publish_status_periodically() -> None:
        while True:
            await asyncio.sleep(STATUS_INTERVAL_S)
            orchestrator.publish_status()

    async with asyncio.TaskGroup() as group:
        background_tasks = [
            group.create_task(rpc_client.poll_replies()),
            group.create_task(publish_status_periodically()),
        ]
        results = await orchestrator.run_study()
        for task in background_tasks:
            task.cancel()
    write_report(results, store.run_directory)
    write_model_cards(
        store.run_directory, results.summaries, has_simulated_cbct=results.manifest.simulated_cbct
    )
    orchestrator.mark_finished()


def _unwrap_exception_group(error: Exception) -> Exception:
    return (
        _unwrap_exception_group(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
    )
