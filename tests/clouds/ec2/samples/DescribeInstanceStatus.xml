<DescribeInstanceStatusResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">
  <instanceStatusSet>
    <item>
      <instanceId>i-1</instanceId>
      <instanceState><code>16</code><name>running</name></instanceState>
      <systemStatus>
        <status>impaired</status>
        <details>
          <item>
            <name>reachability</name>
            <status>failed</status>
            <impairedSince>2025-06-02T05:00:00.000Z</impairedSince>
          </item>
        </details>
      </systemStatus>
      <instanceStatus><status>ok</status></instanceStatus>
      <eventsSet>
        <item>
          <code>instance-retirement</code>
          <description>Its host is wearing out</description>
          <notBefore>2025-06-16T00:00:00+0000</notBefore>
        </item>
      </eventsSet>
    </item>
  </instanceStatusSet>
</DescribeInstanceStatusResponse>
