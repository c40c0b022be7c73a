"""The yardstick of the `measured` budget and of the `logic` test: what the reference itself loses when it is rounded.

`wide` runs a reference in float64, `steps` rounds or shakes each of its steps, `spread` turns a few such runs into a
usual error for each element, and `limits` holds a result against that.
"""
