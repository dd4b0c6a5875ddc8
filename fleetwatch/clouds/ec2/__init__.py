"""EC2 instances, through boto3."""
