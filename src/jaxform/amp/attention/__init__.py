"""Recognising the attention that a vendor's kernel can run, and calling that kernel.

While a program is traced, `matching` describes a softmax as a `Call`, and `operations` makes that
one operation with its derivatives. When the program is lowered, `routes` chooses the kernels, and
`checking` tries each on the device. `calling` then runs the first that fits the mask: `native`
passes no mask array, and `masked` passes one.

`dense` defines the shapes that all of these use. "lse" is short for log-sum-exp.
"""
