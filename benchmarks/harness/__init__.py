"""What the commands in the folder above share: workloads, files, servers, peers and the limit."""
