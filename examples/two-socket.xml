<!-- A made-up machine in NCCL's topology format: two nodes of 8 cores, each with two GPUs and a NIC. -->
<system version="1">
  <cpu numaid="0" affinity="00ff00ff">
    <pci busid="0000:81:00.0" class="0x030200" vendor="0x10de"/>
    <pci busid="0000:82:00.0" class="0x030200" vendor="0x10de"/>
    <pci busid="0000:83:00.0" class="0x020700" vendor="0x15b3"><nic><net name="mlx5_1"/></nic></pci>
  </cpu>
  <cpu numaid="1" affinity="ff00ff00">
    <pci busid="0000:01:00.0" class="0x030200" vendor="0x10de"/>
    <pci busid="0000:02:00.0" class="0x030200" vendor="0x10de"/>
    <pci busid="0000:03:00.0" class="0x020700" vendor="0x15b3"><nic><net name="mlx5_0"/></nic></pci>
  </cpu>
</system>
