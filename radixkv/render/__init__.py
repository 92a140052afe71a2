"""A request as the tokens that a server would run, made by SGLang's own serving code with our repairs.

Importing its modules imports SGLang, which takes seconds.
"""
