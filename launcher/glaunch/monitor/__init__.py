"""The always-on measurements of a job, and the findings that come from them.

Each probe reports its steps to its node (`node.py`), which adds what is seen from outside and sends all to the node
of rank 0 (`job.py`). That one cuts the steps into periods, compares the ranks in each, and weighs the evidence.
"""
