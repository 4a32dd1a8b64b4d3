"""Anyone's weights into a model: matching their keys, the plan, loading it, and the report."""
