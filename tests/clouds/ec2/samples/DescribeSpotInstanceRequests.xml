<DescribeSpotInstanceRequestsResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">
  <spotInstanceRequestSet>
    <item>
      <spotInstanceRequestId>sir-1</spotInstanceRequestId>
      <spotPrice>0.400000</spotPrice>
      <type>one-time</type>
      <state>active</state>
      <status><code>fulfilled</code><updateTime>2025-06-02T03:00:01.000Z</updateTime></status>
      <instanceId>i-1</instanceId>
    </item>
  </spotInstanceRequestSet>
</DescribeSpotInstanceRequestsResponse>
