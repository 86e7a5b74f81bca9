# Under bf16-mixed all weights are gathered in bf16 and gradients are summed in fp32, as in Yandex's runs.
# trainer=gpu chooses this. Add strategy=yafsdp for exactly DDP's numbers.
defaults:
  - yafsdp

param_dtype: ${oc.select:param_dtype_for.${trainer.precision},null}
