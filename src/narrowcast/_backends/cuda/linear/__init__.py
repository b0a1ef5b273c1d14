"""A product on tensor cores. Its frame is written by hand, and its decoders are generated from the codecs.

A thread block walks along some rows of the weight in steps. A step's codes, scales and x are copied to a *stage* of
shared memory, several steps ahead. Loads into registers would not do: there, a wait for one is a wait for all.

The weights are the 16-row operand of each product, and x is the other. Four neighbouring threads, a *quad*, share rows
of both, and each takes a *run* of their columns. A *slab* is the columns of a quad's four runs, and a step is one or
more slabs for each *column warp*. Each term of a row of x is a *line*.

    schedule.py     chooses a `Cut`
    layout.py       works out its sizes, and the places in a stage
    source.py       writes those constants and the generated functions, and joins the .cuh files to them
"""
