"""`jaxform.unpad`: running a function's layers only on the rows that a result depends on.

`liveness` derives a Boolean for each row from the function's own masks. `running` then gathers the
live rows before each layer, and restores the padded layout where an operation mixes the rows.
"""
