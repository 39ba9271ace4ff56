"""This package is the service: the REST API, the queue of trials and their leases, and the planner that fills the
queue.
"""
