"""The instruction set that recordings run on, and a few loops that NumPy is slow at. It knows no algorithm.

Nothing here checks bounds, but for the indices that an instruction reads from data.
"""
