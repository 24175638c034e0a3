"""Event sinks: a JSON Lines file, a webhook and an MQTT broker."""
