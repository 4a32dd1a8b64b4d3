_target_: lora.adapted
base: distilbert/distilgpt2
rank: 4
