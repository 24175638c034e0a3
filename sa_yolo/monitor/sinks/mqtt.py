"""Publish events to an MQTT broker with QoS 1."""

import json
import time
import uuid
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from sa_yolo.io.streams import redact_address
from sa_yolo.monitor.http import describe_network_error
from sa_yolo.monitor.outbox import OutboxMessage
from sa_yolo.monitor.sinks.base import TIMEOUT_SECONDS, DeliveryError, EventSink, RejectionError
from sa_yolo.monitor.urls import split_credentials

_DEFAULT_TOPIC_PREFIX = "sa-yolo"
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 20  # also paho's timeout for the TLS handshake


class MqttSink(EventSink):
    """Publishes to PREFIX/CAMERA/TYPE, where PREFIX is the URL's path.

    It prefers MQTT 5, because a 3.1.1 broker acknowledges a message that its access rules discard.
    """

    name = "mqtt"

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._credentials = split_credentials(url)[1]
        self._topic_prefix = unquote(self._url.path).strip("/") or _DEFAULT_TOPIC_PREFIX
        self._client: Client | None = None
        self._reason_codes: list[ReasonCode] = []  # of the acknowledgements that paho's callbacks received
        self.label = f"MQTT broker {redact_address(url)}"

    def send_message(self, message: OutboxMessage) -> None:
        event = json.loads(message.body)
        try:
            client = self._client or self._connect_broker()
            client.publish(f"{self._topic_prefix}/{event['camera']}/{event['type']}", message.body, qos=1)
            reason_code = self._wait_for_acknowledgement(client)
        except (OSError, ValueError) as error:
            raise DeliveryError(describe_network_error(error)) from None
        if reason_code is None:  # as a broker does when a message is over its size limit
            self.close()
            raise RejectionError("the broker closed the connection")
        if reason_code.is_failure:
            raise RejectionError(f"publishing failed: {reason_code}")

    def close(self) -> None:
        if self._client:
            self._client.disconnect()
            if connection := self._client.socket():
                connection.close()
        self._client = None

    def _connect_broker(self) -> Client:
        for protocol in (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311):
            self.close()
            self._client = client = self._create_client(protocol)
            client.connect(
                str(self._url.hostname), self._url.port or _DEFAULT_PORTS[self._url.scheme], _KEEPALIVE_SECONDS
            )
            reason_code = self._wait_for_acknowledgement(client)
            if reason_code is not None and reason_code != "Unsupported protocol version":
                break
        if reason_code is None or reason_code.is_failure:
            raise DeliveryError(f"connecting failed: {reason_code or 'the broker closed the connection'}")
        return client

    def _create_client(self, protocol: MQTTProtocolVersion) -> Client:
        def store_reason_code(_client: Any, _userdata: Any, _details: Any, reason_code: ReasonCode, _: Any) -> None:
            self._reason_codes.append(reason_code)

        self._reason_codes.clear()
        client_id = f"sayolo{uuid.uuid4().hex[:16]}"
        client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False)
        client.on_connect = client.on_publish = store_reason_code
        if self._credentials:
            client.username_pw_set(*self._credentials)
        if self._url.scheme == "mqtts":
            client.tls_set()  # verifies the certificate and the host name
        return client

    def _wait_for_acknowledgement(self, client: Client) -> ReasonCode | None:
        """Return the next acknowledgement's reason code, or None if the connection ends first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self._reason_codes:
            if time.monotonic() > deadline:
                raise TimeoutError
            if client.loop() != MQTTErrorCode.MQTT_ERR_SUCCESS and not self._reason_codes:
                return None
        return self._reason_codes.pop()
