"""What the tracer and the audit share: from the products that they see to the terms of a cost."""
