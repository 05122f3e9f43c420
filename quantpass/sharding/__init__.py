"""Layer 2: quantized weights under FSDP2. torch.distributed does the sharding and all the communication."""
