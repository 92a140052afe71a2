"""`radixkv plan`: how much memory and disk a workload pays for."""
