"""The same metrics through OpenTelemetry."""
