"""The check for a kernel or a small module, which compares it with the truth element by element.

`example_checker` runs one example. `oracle` says where the right answer comes from, `expectation`
holds that answer and the tolerance around it, and `comparison` holds the kernel's answer to them.
`kinks` and `subgradients` allow for answers that may differ at a tie. If the oracle's gradients are
the kernel's own, `gradients` confirms them with finite differences.
"""
