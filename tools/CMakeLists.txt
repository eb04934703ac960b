add_server_code(kinds cli/kinds.c)
add_command_code(cli cli/checkpoint.c cli/completion.c cli/doctor.c cli/help.c cli/ls.c cli/main.c
  cli/metrics.c cli/output.c cli/progress.c cli/rm.c cli/serve.c cli/status.c cli/top.c cli/verify.c)
add_command_code(convert convert/exchange.c convert/export.c convert/huggingface.c convert/huggingface_export.c
  convert/huggingface_import.c convert/import.c convert/outline.c convert/safetensors.c convert/tensordict.c
  convert/datasets.c convert/variable_fields.c)
