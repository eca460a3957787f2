"""How the ranks make one step together: as replicas under DDP, or as shards under FSDP2."""
