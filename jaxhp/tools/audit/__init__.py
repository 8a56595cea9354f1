"""What half precision loses, against float32."""
