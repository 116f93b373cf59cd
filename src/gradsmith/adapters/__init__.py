"""What the tools need of a framework, and the parts that the frameworks' adapters share."""
