"""Storages that processes share.

memory.py    makes and maps the memory, once in each process
messages.py  what multiprocessing writes for a storage or a view, and how that is read
lender.py    keeps the storages of this process's unread messages
loans.py     how a reader gets a descriptor from the lender

Only memory.py is imported with vmmem. The others are loaded with the first shared storage.
"""
