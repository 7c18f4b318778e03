"""The Streamlit shell, which serves the pages and gives them their theme."""
