"""The code that depends on JAX's versions, private names, jaxprs and call stacks. None of it refers to Param."""
