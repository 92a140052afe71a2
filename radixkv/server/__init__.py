"""radixkv's HTTP layer: keys, prompt caching, billing, the decision log and our routes.

It imports nothing of SGLang. `port` lists what it needs from the engine, and `engine.http` supplies that.
"""
