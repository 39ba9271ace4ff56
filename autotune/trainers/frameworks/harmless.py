"""Keys of TRL, Axolotl and LLaMA-Factory that set logging, saving, evaluation, the data or the schedule.

They bear on no step's memory. Any other key that Autotune does not apply gets a warning.
"""

_NAMES = """
    adam_beta1 adam_beta2 adam_beta3 adam_epsilon adam_epsilon2 adapter_name_or_path added_tokens_overrides
    assistant_only_loss auto_resume_from_checkpoints average_tokens_across_devices axolotl_config_path
    base_model_ignore_patterns batch_eval_metrics bench_dataset beta bf16_full_eval cache_dir chat_template
    chat_template_jinja chat_template_kwargs chat_template_path comet_api_key comet_experiment_config
    comet_experiment_key comet_mode comet_online comet_project_name comet_workspace completion_only_loss
    cosine_constant_lr_ratio cosine_min_lr_ratio data_seed dataloader_drop_last dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
    dataloader_prefetch_factor dataset dataset_config dataset_dir dataset_exact_deduplication dataset_keep_in_memory
    dataset_kwargs dataset_name dataset_num_proc dataset_prepared_path dataset_processes dataset_shard_idx
    dataset_shard_num dataset_streaming dataset_test_split dataset_text_field dataset_train_split datasets ddp
    ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout
    debug dion_lr disable_tqdm do_bench_eval do_causal_lm_eval do_eval do_sample do_train dpo_beta
    dpo_generate_during_eval dpo_label_smoothing early_stopping_patience early_stopping_steps embedding_lr
    embedding_lr_scale enable_torch_profiler env eos_token eot_tokens eta_min eval_accumulation_steps
    eval_batch_size eval_causal_lm_metrics eval_dataset eval_delay eval_do_concat_batches eval_max_new_tokens
    eval_num_beams eval_on_each_dataset eval_on_start eval_packing eval_sample_packing eval_sequence_len eval_steps
    eval_strategy eval_table_size eval_use_gather_object evals_per_epoch evaluation_strategy export_hub_model_id
    export_quantization_dataset export_quantization_nsamples f_alpha_divergence_coef fix_untrained_tokens
    fp16_full_eval generate_samples generation_do_sample generation_max_new_tokens gradio_max_new_tokens
    greater_is_better group_by_length hf_hub_token hf_mlflow_log_artifacts hf_use_auth_token hub_always_push
    hub_model_id hub_private_repo hub_revision hub_strategy hub_token ignore_pad_token_for_loss
    include_effective_tokens_per_second include_for_metrics include_num_input_tokens_seen include_tokens_per_second
    jagged_restart_warmup_steps label_smoothing label_smoothing_factor ld_alpha learning_rate load_best_model_at_end
    local_rank log_level log_level_replica log_on_each_node logging_dir logging_first_step logging_nan_inf_filter
    logging_steps logging_strategy lora_alpha lora_alpha_pattern lora_model_dir loraplus_lr_embedding
    loraplus_lr_ratio loss_watchdog_patience loss_watchdog_threshold low_cpu_mem_usage lr_div_factor lr_groups
    lr_quadratic_warmup lr_scheduler lr_scheduler_kwargs lr_scheduler_type max_new_tokens max_samples max_steps
    media_dir metric_for_best_model min_sample_len mlflow_experiment_name mlflow_run_name mlflow_tracking_uri
    model_revision ms_hub_token neftune_noise_alpha noisy_embedding_alpha num_dataset_shards_to_save num_epochs
    num_generation_samples num_train_epochs om_hub_token otel_metrics_host otel_metrics_port output_dir
    overwrite_cache overwrite_output_dir pad_token peft_use_rslora per_device_eval_batch_size plot_loss pref_beta
    preprocessing_num_workers pretraining_dataset pretraining_sample_concatenation profile_modules
    profiler_active_steps profiler_output_dir profiler_profile_memory profiler_record_shapes profiler_repeat
    profiler_steps profiler_steps_start profiler_wait_steps profiler_warmup_steps profiler_with_stack project
    push_dataset_to_hub push_to_hub ray_init_kwargs ray_num_workers ray_run_name ref_model_mixup_alpha
    remove_unused_columns report_to resources_per_worker resume_from_checkpoint revision_of_model rl_beta rpo_alpha
    run_name sample_packing_bin_size sample_packing_eff_est sample_packing_group_size sample_packing_mp_start_method
    sample_packing_sequentially save_first_step save_on_each_node save_only_model save_safetensors save_steps
    save_strategy save_total_limit saves_per_epoch seed shuffle_before_merging_datasets shuffle_dataset
    shuffle_merged_datasets skip_memory_metrics skip_prepare_dataset skip_special_tokens sortish_sampler
    special_tokens split_special_tokens streaming streaming_multipack_buffer_size strict swanlab_api_key
    swanlab_lark_secret swanlab_lark_webhook_url swanlab_logdir swanlab_mode swanlab_project swanlab_run_name
    swanlab_workspace template test_datasets tokenized_path tokenizer_config tokenizer_legacy
    tokenizer_save_jinja_files tokenizer_type tokenizer_use_fast tokenizer_use_mistral_common torchdistx_path
    total_num_tokens total_supervised_tokens trackio_bucket_id trackio_project_name trackio_run_name
    trackio_space_id trackio_static_space_id train_on_inputs train_on_prompt trust_remote_code use_cache use_comet
    use_cpu use_fast_tokenizer use_kv_cache use_mlflow use_otel_metrics use_ray use_rslora use_swanlab
    use_tensorboard use_trackio use_wandb val_set_size val_size wandb_entity wandb_log_model wandb_mode wandb_name
    wandb_project wandb_run_id wandb_watch warmup_ratio warmup_steps weight_decay
"""
HARMLESS = frozenset(_NAMES.split())
