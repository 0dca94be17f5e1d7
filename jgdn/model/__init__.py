"""The model, as Flax modules over the ops.

The same modules run in two ways. Given `Sequences`, they read whole sequences, keep nothing and can be differentiated.
Given a `ForwardBatch`, they read one step of the engine, and each mixer continues from its cache.
"""
