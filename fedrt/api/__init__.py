"""The public Python API, which `fedrt` exports and the workstation commands call.

Each function imports the client or server code on call, to keep startup fast.
"""
