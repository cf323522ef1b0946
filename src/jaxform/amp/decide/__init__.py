"""Pass 2: dataflow and the policy give each product a precision."""
