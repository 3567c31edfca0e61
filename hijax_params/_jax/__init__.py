"""All that knows JAX's versions, private names, jaxprs and call stacks. Nothing here knows what a Param is."""
