"""Runs a computation on the clients' data.

A call arrives at one of the `contexts`. `client_data` reads its argument, `packing`
lays the clients out on the `devices`, and `execution` compiles and runs the plan.
"""
