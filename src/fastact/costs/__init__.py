"""Measure, store and display the cost table: the time of each function relative to ReLU.

`measure` times the `calls` and their `baselines` with `timing`, and `results` stores the times.
`overview` arranges them beside the `recorded` machines, and `tables` in the detailed tables.
`render` formats those as text, and `charts` draws them.

A *form*, as the result file calls it, is "forward" or "derivative" (`grad`, or else `backward`).
"""
