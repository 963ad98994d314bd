"""The check of a kernel whose tensors are large. They stay on the device where it runs.

`checker` has the stages. `separability` finds the axes along which the reference can be run in
slices, and `slicing` cuts along them. `comparison` holds one full-size call to those slices, which
`sliced_call` evaluates.

Where no size may be drawn, `blocks` puts small examples through the kernel by way of `tiles`.
`largest` goes up to `Dim(max=)`, by way of `among_zeros` where it can.
"""
