"""The outbox and its sinks, against receivers that the tests start on 127.0.0.1."""

import base64
import json
import os
import shutil
import socketserver
import subprocess
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from sa_yolo.core.errors import UserError
from sa_yolo.monitor.database import connect_register, write_transaction
from sa_yolo.monitor.delivery import deliver_events
from sa_yolo.monitor.events import AlarmEvent
from sa_yolo.monitor.outbox import count_pending_messages, enqueue_event
from sa_yolo.monitor.sinks import webhook, worker
from tests.loopback import serve_http
from tests.monitor.edge_support import (
    create_config,
    find_free_port,
    read_events,
    read_manual_example,
    serve_webhook,
    wait_until,
)

CROP = b"\xff\xd8 crop"


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    timings = {"_POLL_SECONDS": 0.01, "_INITIAL_BACKOFF_SECONDS": 0.002, "_DRAIN_SECONDS": 0.5}
    for name, seconds in (timings | {"_MAX_BACKOFF_SECONDS": 0.05}).items():
        monkeypatch.setattr(worker, name, seconds)
    monkeypatch.delenv(webhook.SECRET_VARIABLE, raising=False)


def build_event(event_id):
    return AlarmEvent(event_id, "defect.new", datetime(2027, 1, 9, tzinfo=UTC), "yard", "D1", {"score": 0.5})


def enqueue_events(config, event_ids):
    with closing(connect_register(config.out)) as connection, write_transaction(connection):
        for event_id in event_ids:
            enqueue_event(connection, build_event(event_id), CROP)


def run_delivery(config, event_ids=""):
    with deliver_events(config):
        enqueue_events(config, event_ids)


def count_pending(config):
    with closing(connect_register(config.out)) as connection:
        counts = count_pending_messages(connection)
        assert bool(counts) == bool(connection.execute("SELECT count(*) FROM outbox").fetchone()[0])
    return counts


def join_ids(events):
    return "".join(event["id"] for event in events)


def test_enqueue_event_is_rolled_back_with_transaction():
    config = create_config()
    with closing(connect_register(config.out)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        enqueue_event(connection, build_event("a"))
        connection.execute("ROLLBACK")
    run_delivery(config, "b")
    assert read_events() == [
        {"id": "b", "type": "defect.new", "time": "2027-01-09T00:00:00+00:00", "camera": "yard", "defect_id": "D1"}
        | {"score": 0.5, "format_version": 1}
    ]


@pytest.mark.parametrize("written_fraction", [0, 0.5, 1])
@pytest.mark.parametrize("earlier_ids", ["", "a"])
def test_file_sink_recovers_from_interrupted_write(earlier_ids, written_fraction):
    config = create_config()
    run_delivery(config, earlier_ids)
    enqueue_events(config, "bc")
    line = build_event("b").to_json() + "\n"
    with open("out/events.jsonl", "a") as file:
        file.write(line[: int(written_fraction * len(line))])
    run_delivery(config)
    assert join_ids(read_events()) == earlier_ids + "bc"


def test_compute_signature_matches_standard_webhooks_test_vector(monkeypatch):
    monkeypatch.setenv(webhook.SECRET_VARIABLE, "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    key = webhook.load_signing_key(Path())
    signature = webhook.compute_signature(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, b'{"test": 2432232314}')
    assert signature == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.parametrize("secret", ["plain text", None])
def test_webhook_is_signed_with_provided_or_generated_secret(monkeypatch, secret):
    if secret:
        monkeypatch.setenv(webhook.SECRET_VARIABLE, secret)
    with serve_webhook() as server:
        for event_id in "ab":
            run_delivery(create_config(webhook=server.url), event_id)
    secret_file = Path("out/.webhook-secret")
    assert secret_file.exists() != bool(secret)
    assert secret or os.name == "nt" or secret_file.stat().st_mode & 0o777 == 0o600
    manual = {}
    exec(read_manual_example("python"), manual)
    assert join_ids(server.accepted) == "ab"
    for headers, body in server.requests:
        assert manual["verify_request"](secret or secret_file.read_text(), headers, body)
        assert not manual["verify_request"]("other", headers, body)
        assert base64.b64decode(json.loads(body)["crop"]) == CROP


@pytest.mark.parametrize("status", [503, 500, 401, 404, 400, 307, None])
def test_webhook_outage_keeps_events_in_order(status):
    with serve_webhook(lambda event: status) as server:
        config = create_config(webhook=server.url)
        with pytest.raises(UserError, match=rf"3 event\(s\) could not be delivered to webhook {server.url} "):
            run_delivery(config, "abc")
        assert join_ids(read_events()) == "abc"
        server.get_status = lambda event: 200
        run_delivery(config, "d")
    assert join_ids(server.accepted) == join_ids(read_events()) == "abcd"
    assert count_pending(config) == {}


@pytest.mark.parametrize("status", [400, 403, 500, None])
def test_rejected_event_is_kept_without_blocking_later_events(status):
    with serve_webhook(lambda event: status if event["id"] in "bc" else 200) as server:
        config = create_config(webhook=server.url, once=False)
        with deliver_events(config):
            enqueue_events(config, "abcde")
            wait_until(lambda: join_ids(server.accepted) == "ade")
        assert count_pending(config) == {"webhook": 2}
        server.get_status = lambda event: 200
        run_delivery(replace(config, once=True))
    assert join_ids(server.accepted) == "adebc"


def test_webhook_omits_crop_over_receiver_limit():
    with serve_webhook(lambda event: 413 if "crop" in event else 200) as server:
        run_delivery(create_config(webhook=server.url), "a")
    assert server.accepted == read_events()


def test_blocked_webhook_does_not_delay_file_sink():
    release_event = threading.Event()
    with serve_webhook(lambda event: release_event.wait(30) and 200) as server:
        config = create_config(webhook=server.url, once=False)
        with deliver_events(config):
            enqueue_events(config, "ab")
            wait_until(lambda: count_pending(config) == {"webhook": 2}, timeout=10)
            release_event.set()
            wait_until(lambda: join_ids(server.accepted) == "ab")


def test_backlog_reaches_corrected_url_without_storing_secrets(caplog, monkeypatch):
    monkeypatch.setenv(webhook.SECRET_VARIABLE, "SECRET")
    address = f"user:SECRET@127.0.0.1:{find_free_port()}/SECRET"
    with pytest.raises(UserError, match=r"webhook.*connection refused.*MQTT.*connection refused") as raised:
        run_delivery(create_config(webhook=f"http://{address}?token=SECRET", mqtt=f"mqtt://{address}"), "a")
    run_delivery(create_config())
    assert "1 event(s) stay in the outbox until --webhook is set again" in caplog.text
    with serve_webhook() as server:
        run_delivery(create_config(webhook=server.url.replace("//", "//user:SECRET%40@")))
    assert join_ids(server.accepted) == "a"
    assert server.requests[0][0]["Authorization"] == f"Basic {base64.b64encode(b'user:SECRET@').decode()}"
    assert "SECRET" not in caplog.text + str(raised.value)
    assert not any(b"SECRET" in path.read_bytes() for path in Path("out").iterdir())


@contextmanager
def run_broker(port, *settings):
    program = shutil.which("mosquitto") or pytest.skip("needs mosquitto")
    # As root, mosquitto would switch to a user that cannot read the test's files.
    lines = ["user root", "log_dest stderr", f"listener {port} 127.0.0.1", *settings]
    Path("mosquitto.conf").write_text("\n".join(lines))
    with subprocess.Popen([program, "-c", "mosquitto.conf"], stderr=subprocess.PIPE, text=True) as broker:
        try:
            assert any(line.endswith("running\n") for line in broker.stderr)
            yield
        finally:
            broker.kill()


@contextmanager
def subscribe_topics(port):
    """Yield the list of the messages that the broker forwards."""
    messages, subscribed_event = [], threading.Event()
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _client, _userdata, message: messages.append(message)
    client.on_subscribe = lambda *_: subscribed_event.set()
    client.connect("127.0.0.1", port)
    client.subscribe("#", qos=1)
    client.loop_start()
    try:
        assert subscribed_event.wait(30)
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


def test_mqtt_delivers_backlog_after_broker_outage():
    port = find_free_port()
    config = create_config(mqtt=f"mqtt://127.0.0.1:{port}/site/north")
    with pytest.raises(UserError, match=r"2 event\(s\) could not be delivered to MQTT broker"):
        run_delivery(config, "ab")
    with run_broker(port, "allow_anonymous true"), subscribe_topics(port) as messages:
        run_delivery(config, "c")
        wait_until(lambda: len(messages) == 3)
    assert [json.loads(message.payload) for message in messages] == read_events()
    assert {(message.topic, message.qos) for message in messages} == {("site/north/yard/defect.new", 1)}


def test_mqtts_verifies_certificate_credentials_and_authorization(monkeypatch):
    port = find_free_port()
    if not (shutil.which("openssl") and shutil.which("mosquitto_passwd")):
        pytest.skip("needs openssl and mosquitto")
    for command in (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-subj /CN=broker -addext subjectAltName=IP:127.0.0.1",
        "mosquitto_passwd -c -b passwords ana p@ss",
    ):
        subprocess.run(command.split(), check=True, capture_output=True)
    Path("acl").write_text("user ana\ntopic write sa-yolo/#\n")
    url = f"mqtts://ana:p%40ss@127.0.0.1:{port}"
    with run_broker(port, "certfile cert.pem", "keyfile key.pem", "password_file passwords", "acl_file acl"):
        with pytest.raises(UserError, match="TLS certificate rejected"):
            run_delivery(create_config(mqtt=url), "a")
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        with pytest.raises(UserError, match="connecting failed: Not authorized"):
            run_delivery(create_config(mqtt=url.replace("p%40ss", "other")))
        with pytest.raises(UserError, match="publishing failed: Not authorized"):
            run_delivery(create_config(mqtt=f"{url}/forbidden"))
        config = create_config(mqtt=url)
        assert count_pending(config) == {"mqtt": 1}
        run_delivery(config)
    assert count_pending(config) == {}


def test_mqtt_falls_back_to_version_3():
    protocol_levels, payloads = [], []

    class Version3Handler(socketserver.StreamRequestHandler):
        def read_packet(self):
            _, length = self.rfile.read(2)
            return self.rfile.read(length if length < 128 else length - 128 + 128 * self.rfile.read(1)[0])

        def handle(self):
            protocol_levels.append(self.read_packet()[6])
            self.wfile.write(bytes([0x20, 2, 0, protocol_levels[-1] != 4]))  # CONNACK; 1 is a version error
            if protocol_levels[-1] == 4:
                packet = self.read_packet()
                offset = 2 + int.from_bytes(packet[:2])  # after the topic
                payloads.append(json.loads(packet[offset + 2 :]))
                self.wfile.write(b"\x40\x02" + packet[offset : offset + 2])  # PUBACK

    with serve_http(Version3Handler) as server:
        run_delivery(create_config(mqtt=server.url.replace("http", "mqtt")), "a")
    assert (protocol_levels, payloads) == ([5, 4], read_events())
