"""Any input from the other side is either parsed or rejected with a FedrtError."""

import json
from contextlib import suppress

import httpx
import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.proto import fleet_pb2, message_pb2
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from fedrt import __version__
from fedrt.client.deployment import approval, join
from fedrt.client.deployment.state import KEY_FILE
from fedrt.server.aggregation.fedavg import FedAvgAggregator
from fedrt.server.deployment import site_registry
from fedrt.server.deployment.daemon import CoordinatorDaemon
from fedrt.server.deployment.state import JOB_FILE, RunJob
from fedrt.server.deployment.status_text import format_server_status
from fedrt.server.orchestration.planning import derive_plan
from fedrt.server.orchestration.summary_validation import validate_summaries
from fedrt.server.report import write_report
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.shared.errors import FedrtError
from fedrt.shared.model.weights import deserialize_weights, encode_update, serialize_weights
from fedrt.shared.schema import messages
from fedrt.shared.schema.invitation import Invitation, JoinRequest
from fedrt.shared.schema.serialization import (
    MalformedMessageError,
    parse_reply,
    parse_request,
    serialize_message,
)
from fedrt.shared.transport import objects, protocol
from fedrt.shared.transport.fleet_client import FleetClient
from fedrt.shared.transport.objects import set_coordinator_identity
from fedrt.shared.transport.tls import create_client_ssl_context, load_private_key
from tests.deployment.fixtures import RUN_ID, collect_replies, send_summary_request
from tests.deployment.mutations import corrupt_bytes, iter_seeded_rngs, mutate_json
from tests.server.studies import make_synthetic_study

MANIFEST = StudyManifest(study=Study(structures=["X"], folds=2), sites=("a", "b"))


@pytest.fixture(scope="module")
def synthetic_results():
    sizes, strategies = {"a": 12, "b": 20}, ["multi-site", "single-site"]
    settings = ({"structures": ["X"]}, {"task": "cbct-to-ct", "experiments": {"seeds": 2}})
    return [
        make_synthetic_study(sizes, strategies=strategies, **options)[0] for options in settings
    ]


def mutate_record(record, rng):
    if rng.random() < 0.2:
        return corrupt_bytes(record.model_dump_json().encode(), rng)
    return json.dumps(mutate_json(record.model_dump(mode="json"), rng)).encode()


def mutate_protobuf(protobuf, rng):
    with suppress(ParseError, TypeError, SystemError, UnicodeError):
        if rng.random() < 0.7:
            return ParseDict(
                mutate_json(MessageToDict(protobuf), rng), type(protobuf)()
            ).SerializeToString()
    return corrupt_bytes(protobuf.SerializeToString(), rng)


def make_message(content):
    set_coordinator_identity(1)
    return Message(content, 2, "train")


def make_json_message(text):
    body = ConfigRecord({"json": text.decode(errors="replace")})
    return make_message(RecordDict({"body": body}))


def test_mutated_requests_are_rejected_or_displayed_safely(deployment, synthetic_results):
    """A parsed manifest is displayed to a user before anyone has approved it."""
    deployment.join_site("a")
    enroll_request = messages.EnrollSite(
        run=RUN_ID, version=__version__, manifest=MANIFEST, site="a"
    )
    rank_request = messages.RankTrials(run=RUN_ID, trials=("x", "y"), round=1)
    requests = [
        enroll_request,
        enroll_request,
        rank_request,
        messages.PrepareCohort(run=RUN_ID, plan=synthetic_results[0].plan),
    ]
    displayed_count = 0
    (deployment.data_directory / "1").mkdir()
    (deployment.data_directory / "1/ct.nii.gz").touch()
    for rng in iter_seeded_rngs(300):
        with suppress(FedrtError):
            request, _ = parse_request(make_json_message(mutate_record(rng.choice(requests), rng)))
            if isinstance(request, messages.EnrollSite):
                text = approval.format_approval_request(
                    deployment.base_directory / "a", request.manifest
                )
                assert text.replace("\n", "").isprintable()
                displayed_count += 1
    assert displayed_count


def test_mutated_replies_are_rejected_or_reach_the_report(synthetic_results, tmp_path):
    report_count = 0
    for rng in iter_seeded_rngs(60):
        results = rng.choice(synthetic_results)
        summary_reply = messages.SummarizedScores(summary=results.summaries["a"])
        with suppress(FedrtError):
            valid_reply = summary_reply if rng.random() < 0.8 else results.sites["a"]
            match reply := parse_reply(make_json_message(mutate_record(valid_reply, rng)))[0]:
                case messages.EnrolledSite():
                    changed_fields = {"sites": results.sites | {"a": reply}}
                    derive_plan(results.manifest.study, changed_fields["sites"].values())
                case messages.SummarizedScores():
                    changed_fields = {"summaries": results.summaries | {"a": reply.summary}}
            validate_summaries(results := results.model_copy(update=changed_fields))
            write_report(results, tmp_path)
            report_count += 1
    assert report_count


@pytest.mark.parametrize("key", ["body", "weights"])
@pytest.mark.parametrize(
    "record", [ArrayRecord(), ConfigRecord({"json": [1], "packed": 1}), MetricRecord({"json": 1})]
)
def test_records_of_the_wrong_type_are_rejected(key, record):
    content = serialize_message(messages.DoneReply(), b"x")
    content[key] = record
    with pytest.raises(MalformedMessageError):
        parse_reply(make_message(content))


def test_corrupt_updates_are_rejected_or_aggregate_to_finite_weights():
    global_weights = {
        "kernel": np.ones((2, 3), np.float16),
        "bias": np.ones(2, "f"),
        "count": np.array(3),
    }
    trained_weights = global_weights | {"kernel": np.full((2, 3), 2, np.float32)}
    serialized_update, aggregated_count = (
        serialize_weights(encode_update(trained_weights, global_weights)),
        0,
    )
    for rng in iter_seeded_rngs(1000):
        with suppress(FedrtError), np.errstate(all="ignore"):
            aggregator = FedAvgAggregator(global_weights)
            aggregator.add_update(
                "a",
                deserialize_weights(corrupt_bytes(serialized_update, rng)),
                rng.choice([1, 10**9]),
            )
            assert all(np.isfinite(array).all() for array in aggregator.compute_weights().values())
            aggregated_count += 1
    assert aggregated_count


def test_corrupt_object_trees_are_rejected_or_parsed():
    packed_message = objects.pack_message(
        make_message(serialize_message(messages.DoneReply(), b"x"))
    )
    for rng in iter_seeded_rngs(500):
        contents = {
            object_id: inflatable.deflate()
            for object_id, inflatable in packed_message.objects_by_id.items()
        }
        object_id, other_object_id = rng.sample(list(contents), 2)
        contents[object_id] = rng.choice(
            [corrupt_bytes(contents[object_id], rng), contents[other_object_id]]
        )
        with suppress(MalformedMessageError):
            assert (
                parse_reply(objects.unpack_message(packed_message.object_tree, contents.get))[0]
                == messages.DoneReply()
            )


def test_mutated_fleet_requests_affect_no_other_site_and_leave_no_files(deployment):
    deployment.join_site("a"), deployment.join_site("b")
    broker = deployment.start_fleet_server("a", "b")
    valid_client, key = deployment.create_fleet_client("b"), deployment.load_site_key("a")
    http_client = deployment.enter_context(
        httpx.Client(base_url=deployment.coordinator.url, verify=deployment.ssl_context)
    )
    node, weights, statuses = {"node_id": broker.get_node_id("a")}, bytes(100_000), set()
    valid_client.activate_node()
    for rng in iter_seeded_rngs(15):
        broker.start_run(RUN_ID, "ab")
        assert not [*broker.spool_directory.iterdir()]
        fuzzed_message_id = send_summary_request(broker, "a", weights)
        valid_message_id = send_summary_request(broker, "b", weights)
        request = broker._pending_requests[fuzzed_message_id].header
        reply = objects.pack_message(
            Message(serialize_message(messages.DoneReply(), b"x" + weights), reply_to=request)
        )
        push_fields = {"messages_list": [reply.header], "message_object_trees": [reply.object_tree]}
        fleet_requests = [
            fleet_pb2.PullMessagesRequest(node=node),
            message_pb2.PullObjectRequest(node=node, object_id=fuzzed_message_id),
            message_pb2.ConfirmMessageReceivedRequest(
                node=node, message_object_id=fuzzed_message_id
            ),
            fleet_pb2.PushMessagesRequest(node=node, **push_fields),
        ]
        for object_id, inflatable in reply.objects_by_id.items():
            content = {"object_id": object_id, "object_content": inflatable.deflate()}
            fleet_requests.append(message_pb2.PushObjectRequest(node=node, **content))
        for fleet_request in fleet_requests:
            body = (
                mutate_protobuf(fleet_request, rng)
                if rng.random() < 0.25
                else fleet_request.SerializeToString()
            )
            headers = protocol.create_signed_headers(key) | {protocol.VERSION_HEADER: __version__}
            if rng.random() < 0.05:
                name = rng.choice(list(headers))
                headers[name] = corrupt_bytes(headers[name].encode(), rng).hex()
            response = http_client.post(
                protocol.PATHS_BY_REQUEST_TYPE[type(fleet_request)], content=body, headers=headers
            )
            statuses.add(response.status_code)
        with suppress(MalformedMessageError):
            collect_replies(broker, fuzzed_message_id)
        request = valid_client.receive_request()
        valid_client.send_reply(
            Message(
                serialize_message(messages.DoneReply(), parse_request(request)[1]), reply_to=request
            )
        )
        assert parse_reply(*collect_replies(broker, valid_message_id))[1] == weights
    assert statuses == {200, 400, 401}


def test_fleet_client_rejects_or_parses_mutated_responses(deployment, monkeypatch):
    """The coordinator is a mock, which draws a new response for each retry."""
    deployment.join_site("a")
    packed_message = objects.pack_message(
        make_message(serialize_message(messages.SummarizeScores(run=RUN_ID)))
    )
    client = FleetClient(
        deployment.coordinator.url,
        deployment.ssl_context,
        deployment.load_site_key("a"),
        lambda error_message: None,
    )
    received_count = 0
    monkeypatch.setattr("fedrt.shared.transport.fleet_client.RETRY_INTERVAL_S", 0)

    def handle_request(http_request):
        valid_response = fleet_pb2.PullMessagesResponse(
            message_object_trees=[packed_message.object_tree]
        )
        if http_request.url.path.endswith("object"):
            inflatable = packed_message.objects_by_id.get(
                message_pb2.PullObjectRequest.FromString(http_request.read()).object_id
            )
            content = inflatable.deflate() if inflatable else b""
            valid_response = message_pb2.PullObjectResponse(
                object_available=True, object_content=content
            )
        body = (
            mutate_protobuf(valid_response, rng)
            if rng.random() < 0.2
            else valid_response.SerializeToString()
        )
        headers = {}
        if rng.random() < 0.1:
            headers[protocol.REJECTION_HEADER] = rng.choice(list(protocol.RejectionReason)).value
            headers["date"] = corrupt_bytes(b"Sat, 02 Jan 2027 18:00:00 GMT", rng)
        status = rng.choice([200] * 9 + [301, 500])
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))

    client._http_client = httpx.Client(
        base_url=deployment.coordinator.url, transport=httpx.MockTransport(handle_request)
    )
    for rng in iter_seeded_rngs(150):  # noqa: B007
        with suppress(FedrtError):
            if request := client.receive_request():
                assert parse_request(request)[0].kind == "summarise"
                objects.pack_message(
                    Message(serialize_message(messages.DoneReply()), reply_to=request)
                )
                received_count += 1
    assert received_count


def test_mutated_enrollment_files_are_rejected_or_usable(deployment):
    """An accepted file must not fail later, when the daemon runs unattended."""
    path, accepted_count = deployment.base_directory / "enrollment-file", 0
    for index, rng in enumerate(iter_seeded_rngs(60)):
        name, state_directory = f"site {index % 50}", deployment.base_directory / str(index)
        path.write_bytes(
            mutate_record(
                invitation := site_registry.invite_site(deployment.server_directory, name), rng
            )
        )
        with suppress(FedrtError):
            invitation = Invitation.from_file(path)
        request = join.join_federation(state_directory, invitation, deployment.data_directory)
        coordinator, key = invitation.coordinator, load_private_key(state_directory / KEY_FILE)
        FleetClient(coordinator.url, create_client_ssl_context(coordinator.authority), key, print)
        path.write_bytes(mutate_record(request, rng))
        with suppress(FedrtError):
            site_registry.admit_site(deployment.server_directory, JoinRequest.from_file(path))
            assert (
                site_registry.SiteRegistry.from_directory(deployment.server_directory).admitted[
                    name
                ]
                == request.public_key
            )
            accepted_count += 1
    assert accepted_count


def test_mutated_job_files_cause_no_unexpected_error(deployment, monkeypatch, caplog):
    (deployment.data_directory / "here").mkdir()
    monkeypatch.chdir(deployment.data_directory / "here")  # a mutated run directory may become ../x
    deployment.join_site("a"), deployment.join_site("b")
    for index, rng in enumerate(iter_seeded_rngs(30)):
        job = RunJob(
            id="1",
            state_directory=deployment.server_directory,
            run_directory=f"run{index}",
            manifest=MANIFEST,
            dropped_sites=[],
        )
        text = json.dumps(mutate_json(job.model_dump(mode="json"), rng))
        (deployment.server_directory / JOB_FILE).write_text(text)
        daemon = CoordinatorDaemon(deployment.server_directory)
        with suppress(FedrtError):
            daemon.reconcile_job()
            format_server_status(
                deployment.coordinator, daemon.get_status().model_copy(update={"written_at": 1e12})
            )
        daemon.close()
    assert not [record for record in caplog.records if record.exc_info]
