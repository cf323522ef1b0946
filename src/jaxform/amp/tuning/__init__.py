"""`tune`: finding, from real values, the products that must stay in float32."""
