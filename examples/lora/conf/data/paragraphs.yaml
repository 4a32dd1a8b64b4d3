_target_: lora.paragraphs
base: ${model.base}
tokens: 48
