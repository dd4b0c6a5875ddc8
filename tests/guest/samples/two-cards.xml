<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
	<timestamp>Mon Jun  2 03:15:00 2025</timestamp>
	<attached_gpus>2</attached_gpus>
	<gpu id="00000000:21:00.0">
		<product_name>Sample 80GB</product_name>
		<persistence_mode>Enabled</persistence_mode>
		<uuid>GPU-aaaa</uuid>
		<gpu_recovery_action>None</gpu_recovery_action>
		<fabric>
			<state>Completed</state>
			<status>Success</status>
		</fabric>
		<performance_state>P0</performance_state>
		<clocks_event_reasons>
			<clocks_event_reason_sw_power_cap>Active</clocks_event_reason_sw_power_cap>
			<clocks_event_reason_hw_slowdown>Not Active</clocks_event_reason_hw_slowdown>
		</clocks_event_reasons>
		<utilization>
			<gpu_util>61 %</gpu_util>
			<memory_util>17 %</memory_util>
		</utilization>
		<ecc_mode>
			<current_ecc>Enabled</current_ecc>
			<pending_ecc>Enabled</pending_ecc>
		</ecc_mode>
		<ecc_errors>
			<volatile>
				<sram_correctable>4</sram_correctable>
				<sram_uncorrectable_parity>0</sram_uncorrectable_parity>
				<sram_uncorrectable_secded>0</sram_uncorrectable_secded>
				<dram_correctable>3</dram_correctable>
				<dram_uncorrectable>0</dram_uncorrectable>
			</volatile>
			<aggregate>
				<sram_correctable>40</sram_correctable>
				<sram_uncorrectable_parity>0</sram_uncorrectable_parity>
				<sram_uncorrectable_secded>0</sram_uncorrectable_secded>
				<dram_correctable>30</dram_correctable>
				<dram_uncorrectable>0</dram_uncorrectable>
				<sram_threshold_exceeded>No</sram_threshold_exceeded>
			</aggregate>
		</ecc_errors>
		<remapped_rows>
			<remapped_row_corr>1</remapped_row_corr>
			<remapped_row_unc>0</remapped_row_unc>
			<remapped_row_pending>No</remapped_row_pending>
			<remapped_row_failure>No</remapped_row_failure>
		</remapped_rows>
		<temperature>
			<gpu_temp>58 C</gpu_temp>
		</temperature>
		<processes>
			<process_info>
				<pid>700</pid>
				<type>C</type>
				<process_name>python train.py</process_name>
				<used_memory>9000 MiB</used_memory>
			</process_info>
		</processes>
	</gpu>

	<gpu id="00000000:22:00.0">
		<product_name>Sample 80GB</product_name>
		<persistence_mode>Disabled</persistence_mode>
		<uuid>GPU-bbbb</uuid>
		<gpu_recovery_action>None</gpu_recovery_action>
		<fabric>
			<state>Completed</state>
			<status>Insufficient Resources</status>
		</fabric>
		<performance_state>P0</performance_state>
		<clocks_event_reasons>
			<clocks_event_reason_sw_power_cap>Not Active</clocks_event_reason_sw_power_cap>
			<clocks_event_reason_hw_slowdown>Active</clocks_event_reason_hw_slowdown>
		</clocks_event_reasons>
		<utilization>
			<gpu_util>N/A</gpu_util>
			<memory_util>N/A</memory_util>
		</utilization>
		<ecc_mode>
			<current_ecc>Enabled</current_ecc>
			<pending_ecc>Enabled</pending_ecc>
		</ecc_mode>
		<ecc_errors>
			<volatile>
				<sram_correctable>0</sram_correctable>
				<sram_uncorrectable_parity>1</sram_uncorrectable_parity>
				<sram_uncorrectable_secded>2</sram_uncorrectable_secded>
				<dram_correctable>0</dram_correctable>
				<dram_uncorrectable>5</dram_uncorrectable>
			</volatile>
			<aggregate>
				<sram_correctable>0</sram_correctable>
				<sram_uncorrectable_parity>10</sram_uncorrectable_parity>
				<sram_uncorrectable_secded>20</sram_uncorrectable_secded>
				<dram_correctable>0</dram_correctable>
				<dram_uncorrectable>50</dram_uncorrectable>
				<sram_threshold_exceeded>Yes</sram_threshold_exceeded>
			</aggregate>
		</ecc_errors>
		<remapped_rows>
			<remapped_row_corr>0</remapped_row_corr>
			<remapped_row_unc>8</remapped_row_unc>
			<remapped_row_pending>Yes</remapped_row_pending>
			<remapped_row_failure>Yes</remapped_row_failure>
		</remapped_rows>
		<temperature>
			<gpu_temp>88 C</gpu_temp>
		</temperature>
		<processes>
			<process_info>
				<pid>300</pid>
				<type>G</type>
				<process_name>Xorg</process_name>
				<used_memory>4 MiB</used_memory>
			</process_info>
		</processes>
	</gpu>

</nvidia_smi_log>
