"""One decoder's ranks on several hosts.

Host 0, the *leader*, has the engine and the first stage. Each other host runs a *follower*, which
calls the leader, starts its own ranks when it is told to, and relays their plans and reports.
Activations go from rank to rank, on torch.distributed.
"""
