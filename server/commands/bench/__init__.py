"""`octavo bench`: its workloads, the client that sends them, and the figures that it reports."""
